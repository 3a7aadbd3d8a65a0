"""The methods of `PyAttentionInputs` that need torch or no speed. The bindings call them."""
