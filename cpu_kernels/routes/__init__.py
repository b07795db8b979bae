"""Which matmuls, convolutions and attention run on our own routine, and how."""
