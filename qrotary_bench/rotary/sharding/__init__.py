"""A rotation whose matrices are spread over the ranks. `model.py` joins the parts."""
