"""Scalar loops as LLVM IR, and LLVM IR as machine code."""
