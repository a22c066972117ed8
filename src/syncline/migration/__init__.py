"""`syncline migrate`: from a TRL or verl file to our config. The keys are in config/foreign/, and the rules here."""
