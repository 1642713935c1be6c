"""The model cards that workers publish in Dynamo's discovery."""

from typing import Any

from dynamo import _core as dynamo


class ModelCards:
    def __init__(self, endpoint: Any) -> None:
        """Of one endpoint's workers. This subscriber is the only class that shows Python cards."""
        self._subscriber = dynamo.FpmEventSubscriber(endpoint)
        self._subscriber.start_tracking()

    def by_instance(self) -> dict[int, str]:
        """Each card is JSON."""
        return {int(key): card for key, card in self._subscriber.get_model_cards().items()}
