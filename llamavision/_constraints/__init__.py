"""Constraints on a reply: JSON Schemas, regular expressions and GBNF grammars."""
