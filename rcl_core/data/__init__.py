"""The input pipeline: readers list images, the store decodes them, and samplers and transforms build batches."""
