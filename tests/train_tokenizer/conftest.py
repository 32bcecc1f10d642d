import pytest

from tokenmill.plan.plan import Options
from tokenmill.storage.location import Location
from tokenmill.train_tokenizer.train import VocabularyRequest, train_vocabulary


@pytest.fixture
def train(project):
    """Trains on a recipe, into a folder of the project."""

    def train(recipe, entries=400, to="tok", sample=10**8, specials=(), overwrite=False, **options):
        request = VocabularyRequest(entries, Location.of(to, str(project.folder)), sample, specials, overwrite)
        return train_vocabulary(recipe, request, Options(**options), lambda *news: None)

    return train
