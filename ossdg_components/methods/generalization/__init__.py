"""Methods that learn from labelled source domains alone."""
