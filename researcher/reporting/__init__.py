"""Presentation of results: text, notebook views, HTML reports, plots and the progress bar."""
