"""Passes over the program that computes the tables."""
