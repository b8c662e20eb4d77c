"""Plain data that all layers share: row types, signatures, the tape and `Ragged`."""
