# To follow a WMH protocol: cerebrospinal fluid gets the lowest score (Pinon 2024, IV.1.2 and B.2)
extends: protocols/wmh-t1-flair
postprocess:
  exclude_csf: true
