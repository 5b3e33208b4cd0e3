"""The statements that only read, in SQL that both databases share."""
