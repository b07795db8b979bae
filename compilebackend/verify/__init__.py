"""`CB_VERIFY`: compares each kernel with ATen while a program runs."""
