"""Fast operators: attention, the loss head, depth-wise convolution and BatchNorm."""
