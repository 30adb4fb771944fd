"""From a picture's file, or a PDF's, to the pixels that a vision tower takes."""
