"""Cuts: variables, such as change points, that rows read only by asking which side of them they are on."""
