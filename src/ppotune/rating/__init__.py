"""`ppotune rate`: a page on which a person rates responses, and the model that learns from it."""
