"""The junction layout: its plan, scenery and traffic."""
