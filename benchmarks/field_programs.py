"""The programs that `field.py` times, by name.

`PROGRAMS[name]()` builds one with random weights, in torch's default dtype. Nothing is downloaded.
"""

from collections.abc import Callable

import field_perception as perception
import field_science as science
import field_search as search
from against_loop import Program

PROGRAMS: dict[str, Callable[[], Program]] = {
    make.__name__: make
    for make in (
        perception.wav2vec2,
        perception.spectrogram,
        perception.tts,
        perception.ctc,
        perception.hungarian,
        perception.images,
        perception.gradient_norms,
        science.fire,
        science.lbfgs,
        science.forces,
        science.own_ode,
        science.pyg,
        science.sinkhorn,
        science.gp,
        search.hf_constrained,
        search.rnnt,
        search.viterbi,
        search.mcts,
        search.episode,
    )
}
