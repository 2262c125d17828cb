"""The built-in terms of a graph client's loss, one in each file. Each has a twin in csrc/common/network/terms."""
