"""From a completed graph to each rank's programs: one pass a file, in the order of `chain`.

lower(context, settings).programs()[Place(Section.FORWARD, 0)]      # the first stage's forward instructions
"""
