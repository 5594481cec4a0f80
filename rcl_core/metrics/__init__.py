"""Statistics of features and predictions: k-NN, feature geometry, OOD scores, forgetting and recovery."""
