"""Open a stored result for reading. Every table, sentence, plot and page starts here."""
