"""What can be told from shapes alone. The pass, the recorder and the report all ask here."""
