"""Evaluation, plots and the HTML report."""
