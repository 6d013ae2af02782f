"""Repair of a digital twin's frames, and insertion of road users into them."""
