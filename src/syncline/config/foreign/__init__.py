"""The table of other frameworks' keys. It drives `syncline migrate`, and the hints for such keys in our configs."""
