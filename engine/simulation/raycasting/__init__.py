"""Ray casting and object placement shared by all layouts."""
