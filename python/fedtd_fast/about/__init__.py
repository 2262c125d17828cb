"""What each name stands for, as `fedtd list NAME` and the docs' tables give it.

Settings, defaults, ranges and needs are read from the classes. The words stand in the TOML files here, one for each
package, and not beside the classes: a study compares the source that computes, and a better sentence must not make its
results stale.

A file has a table for each class, named by its path within the package. Every key is optional:

    ["krum.MultiKrum"]
    summary = "What it does. Only a class that has a name has one."
    paper = "..."
    needs = "What its flags do not say."
    departures = ["From the paper."]
    notes = ["Anything else."]
    settings.keep = "What the setting means. Subclasses inherit this."

Subclasses also inherit the departures and notes of a class that has no summary.
"""
