"""The abbreviations of the AAL3 atlas (Rolls et al. 2020), in words."""

_SIDES = {"L": "left", "R": "right"}
_FAMILIES = {"Thal": "thalamus", "Vermis": "cerebellar vermis", "ACC": "anterior cingulate cortex"}
"""Their parts are finer than an affine registration can place a cluster."""
_NAMES = {
    "Frontal_Sup_2": "superior frontal gyrus",
    "Frontal_Mid_2": "middle frontal gyrus",
    "Frontal_Inf_Oper": "inferior frontal gyrus, opercular part",
    "Frontal_Inf_Tri": "inferior frontal gyrus, triangular part",
    "Frontal_Inf_Orb_2": "inferior frontal gyrus, orbital part",
    "Frontal_Sup_Medial": "superior frontal gyrus, medial part",
    "Frontal_Med_Orb": "superior frontal gyrus, medial orbital part",
    "Rolandic_Oper": "Rolandic operculum",
    "Supp_Motor_Area": "supplementary motor area",
    "Olfactory": "olfactory cortex",
    "Rectus": "gyrus rectus",
    "OFCmed": "medial orbital gyrus",
    "OFCant": "anterior orbital gyrus",
    "OFCpost": "posterior orbital gyrus",
    "OFClat": "lateral orbital gyrus",
    "Cingulate_Ant": "anterior cingulate cortex",
    "Cingulate_Mid": "middle cingulate cortex",
    "Cingulate_Post": "posterior cingulate cortex",
    "Calcarine": "calcarine cortex",
    "Occipital_Sup": "superior occipital gyrus",
    "Occipital_Mid": "middle occipital gyrus",
    "Occipital_Inf": "inferior occipital gyrus",
    "Parietal_Sup": "superior parietal lobule",
    "Parietal_Inf": "inferior parietal lobule",
    "Caudate": "caudate nucleus",
    "Heschl": "Heschl's gyrus",
    "Temporal_Sup": "superior temporal gyrus",
    "Temporal_Mid": "middle temporal gyrus",
    "Temporal_Inf": "inferior temporal gyrus",
    "Temporal_Pole_Sup": "temporal pole",
    "Temporal_Pole_Mid": "temporal pole",
    "Cerebellum_Crus1": "cerebellum, crus I",
    "Cerebellum_Crus2": "cerebellum, crus II",
    "Cerebellum_3": "cerebellum, lobule III",
    "Cerebellum_4_5": "cerebellum, lobules IV and V",
    "Cerebellum_6": "cerebellum, lobule VI",
    "Cerebellum_7b": "cerebellum, lobule VIIb",
    "Cerebellum_8": "cerebellum, lobule VIII",
    "Cerebellum_9": "cerebellum, lobule IX",
    "Cerebellum_10": "cerebellum, lobule X",
    "N_Acc": "nucleus accumbens",
    "VTA": "ventral tegmental area",
    "SN_pc": "substantia nigra",
    "SN_pr": "substantia nigra",
    "Red_N": "red nucleus",
    "LC": "locus coeruleus",
    "Raphe_D": "dorsal raphe nucleus",
    "Raphe_M": "median raphe nucleus",
}
_GYRI = ("Precentral", "Postcentral", "ParaHippocampal", "Lingual", "Fusiform", "SupraMarginal", "Angular")


def readable(abbreviation: str) -> str:
    """`Precentral_L` as "left precentral gyrus"."""
    stem, _, side = abbreviation.rpartition("_")
    if side not in _SIDES:
        stem = abbreviation
    plain = stem.replace("_", " ").lower() + (" gyrus" if stem in _GYRI else "")
    name = _NAMES.get(stem) or _FAMILIES.get(stem.partition("_")[0], plain)
    return f"{_SIDES[side]} {name}" if side in _SIDES else name
