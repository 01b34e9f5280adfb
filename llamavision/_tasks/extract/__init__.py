"""`Model.extract`: a question for each field of a schema, and a value from their answers."""
