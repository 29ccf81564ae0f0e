"""Presentation of results: terminal tables, Markdown and LaTeX summaries, and report.html."""
