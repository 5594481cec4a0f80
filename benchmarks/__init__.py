"""Speed and memory benchmarks, run by `make bench`. Each module in `__main__.SECTIONS` is a section of README.md."""
