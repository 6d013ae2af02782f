"""Procedural triangle meshes of road users."""
