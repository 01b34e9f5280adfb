"""Files of several pages: PDFs and TIFFs."""
