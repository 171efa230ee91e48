"""Methods that also read unlabelled images of the target domain."""
