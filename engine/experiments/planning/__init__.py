"""The queue of hypotheses, and the uploads that test them."""
