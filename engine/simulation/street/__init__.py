"""The street layout for a vehicle-mounted sensor, with domain randomisation against overfitting.

Its dimensions and priors are round values typical of European streets.
"""
