"""The formats that a frozen matrix can be packed in, behind one interface."""
