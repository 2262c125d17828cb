"""What each name stands for, as `fedtd list NAME` and the docs' tables give it.

Settings, defaults, ranges and needs are read from the classes, and a setting's meaning is the docstring under its
field. What a method is, its paper and where ours departs stand in the TOML files here, one for each
package.

A file has a table for each class, named by its path within the package. Every key is optional:

    ["krum.MultiKrum"]
    summary = "What it does. Only a class that has a name has one."
    paper = "..."
    needs = "What its flags do not say."
    departures = ["From the paper."]
    notes = ["Anything else."]

Subclasses also inherit the departures and notes of a class that has no summary.
"""
