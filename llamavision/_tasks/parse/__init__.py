"""`Model.parse`: from pages to Markdown and blocks."""
