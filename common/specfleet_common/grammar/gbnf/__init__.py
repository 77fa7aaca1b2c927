"""Compiles GBNF, the grammars of llama.cpp, to Lark that takes the same texts."""
