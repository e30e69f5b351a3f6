"""The results that are expected to exceed their bound, and the share of it that each may have.

Each has few numbers, on which naive attention happens to be far more exact than it usually is.
They were found on an H200. Another kind of GPU rounds differently, and may find others.
"""

# By program, problem and result.
BEYOND_THE_BOUND = {
    (106, 4, "dsinks"): 4.4,
    (154, 8, "dsinks"): 1.6,
    (211, 2, "dkey"): 1.1,
    (211, 4, "dsinks"): 1.4,
    (277, 4, "dsinks"): 1.3,
    (277, 12, "dsinks"): 1.1,
    (277, 19, "dsinks"): 1.6,
    (291, 5, "dsinks"): 1.1,
    (329, 16, "dsinks"): 9.6,
    (329, 19, "dsinks"): 1.6,
    (337, 9, "dsinks"): 1.5,
    (442, 2, "dsinks"): 5.5,
    (442, 6, "dsinks"): 5.0,
    (442, 17, "dsinks"): 1.4,
    (473, 2, "dsinks"): 1.4,
}
