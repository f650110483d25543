"""What jdl needs of any NNX module, its own or a user's."""
