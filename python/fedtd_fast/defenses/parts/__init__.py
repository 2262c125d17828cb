"""The parts that defenses are made of: metric → amplifier → identifier → combiner.

A metric turns a round into `Vectors`. An amplifier turns those into scores, where higher means more suspicious, or
into distances between clients. An identifier says who is accepted, and a combiner makes the `Verdict`.
"""
