"""A trained intent model, ready to serve."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from slatewise.features.compiled import Array
from slatewise.features.intents import EXPLORATION
from slatewise.features.profile import FEATURES
from slatewise.models import diversity
from slatewise.models.dcn import INPUTS, DeepCrossNetwork, to_anchors, to_inputs
from slatewise.models.files import Manifest, RefusedModelError
from slatewise.models.popularity import Popularity
from slatewise.models.priors import Heads, heads_from_counts

NETWORK = "network."
_REPEAT_SLOW = FEATURES.index("repeat_slow")


class IntentDetails(BaseModel):
    inputs: tuple[str, ...]
    families: tuple[str, ...]
    served: tuple[str, ...]
    """The heads that beat the counts prior. The other families keep that prior."""
    length_cuts_s: tuple[float, float] | None


class IntentModel:
    def __init__(self, manifest: Manifest, tensors: dict[str, Array], families: Sequence[str]) -> None:
        """Raises RefusedModelError for a model that does not fit this release or these families."""
        self.manifest, self.tensors, self.version = manifest, tensors, manifest.version
        try:
            details = IntentDetails.model_validate(manifest.details)
            if details.inputs != INPUTS or details.families != tuple(families):
                raise RefusedModelError(f"{self.version} expects other features or intent families")
            self.network = DeepCrossNetwork(len(families))
            weights = {
                name.removeprefix(NETWORK): tensor for name, tensor in tensors.items() if name.startswith(NETWORK)
            }
            self.network.load_state_dict({name: torch.tensor(tensor) for name, tensor in weights.items()})
            self.popularity = Popularity(*(tensors[name] for name in Popularity._fields)).checked()
            self._percentiles = tensors["percentiles"].reshape(diversity.TABLE_SHAPE)
        except (ValidationError, RuntimeError, KeyError, ValueError) as error:
            raise RefusedModelError(f"{self.version} is not a whole intent model: {error}") from error
        self.length_cuts = details.length_cuts_s
        self._unserved = [number for number, family in enumerate(families) if family not in details.served]
        # A product's last bits depend on the batch's shape. Double precision, rounded afterwards, hides them.
        self.network.double().requires_grad_(False)

    def heads(self, profiles: Array, evidence: Array) -> Heads:
        """`profiles` is PROFILE[n], or f[n, FEATURES]."""
        features = profiles.view(np.float64).reshape(-1, len(FEATURES)) if profiles.dtype.names else profiles
        counts = heads_from_counts(features[:, _REPEAT_SLOW], evidence)
        arguments = (to_inputs(features, evidence), *to_anchors(counts, evidence))
        with torch.inference_mode():
            explore_logits, logits = self.network(*(torch.from_numpy(a.astype(np.float64)) for a in arguments))
            explore = explore_logits.sigmoid_().float().numpy().astype(np.float64)
            mixtures = logits.softmax(dim=2).float().numpy().astype(np.float64)
        mixtures[:, self._unserved] = counts.mixtures[:, self._unserved]
        return Heads(counts.explore if EXPLORATION in self._unserved else explore, mixtures)

    def percentiles(self, profiles: Array) -> Array:
        return diversity.percentiles(self._percentiles, profiles["sample_size"], profiles["score"])
