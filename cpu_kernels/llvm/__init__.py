"""LLVM text, and the compiler and linker for this processor."""
