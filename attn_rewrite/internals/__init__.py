"""Every private PyTorch API that the package uses, in a file for each subject."""
