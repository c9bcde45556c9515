"""The colours of phases and of memory's categories, which read on light and dark alike."""

from stepscope.store.schema import CATEGORIES, PHASES

# These follow Okabe and Ito's, which stay apart under colour blindness. All are light enough to carry black text.
PHASE_COLOURS = dict(zip(PHASES, ("#f0b13c", "#62aef0", "#3fbf9b", "#d694d6", "#aab2bd"), strict=True))
# These are deeper, and of other hues, so that none is taken for a phase.
CATEGORY_COLOURS = dict(
    zip(CATEGORIES, ("#4b56b8", "#b8406e", "#8a6a3f", "#e2683c", "#7d9a2e", "#2b7f93", "#6f757e"), strict=True)
)
