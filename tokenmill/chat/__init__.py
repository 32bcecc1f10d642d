"""Conversations into ids, with a mask of the tokens that are trained."""
