"""Messages in few words, and features as a stock Feast client reads them."""

from slatewise.features.views import LIVE_VIEWS

T0 = 1_700_000_000
NO_TRAINING = {"training.enabled": False}


def item(item_id, creator=None, topics=None, duration=None, **more):
    return {"type": "item", "item_id": item_id, "creator_id": creator, "topics": topics, "duration_s": duration, **more}


def watch(user, item_id, at=0, **more):
    return {"type": "watch", "user_id": user, "item_id": item_id, "timestamp": T0 + at, **more}


def request(user, at=0, **more):
    return {"type": "request", "user_id": user, "timestamp": T0 + at, **more}


def forget(user, at=0):
    return {"type": "forget", "user_id": user, "timestamp": T0 + at}


def catalog(count=40):
    return [item(f"i{n}", f"c{n % 10}", [f"t{n % 4}"], 10 * 3 ** (n % 5)) for n in range(count)]


def feast_features(repo, user_ids, key="user_id", prefix=""):
    """User to view to feature to value, leaving out users that the store does not have."""
    from feast import FeatureStore

    user_ids = list(user_ids)
    names = [f"{prefix}{view}:{name}" for view, features in LIVE_VIEWS.items() for name in features]
    columns = FeatureStore(repo_path=str(repo)).get_online_features(names, [{key: user} for user in user_ids]).to_dict()
    return {
        str(user): {view: {name: columns[name][row] for name in features} for view, features in LIVE_VIEWS.items()}
        for row, user in enumerate(user_ids)
        if columns["lifetime_watches"][row] is not None
    }


def by_id(slates):
    """The API's slates, in the form that `Deployment.slates` gives."""
    return {(slate.user_id, slate.slate_id): slate.model_dump(mode="json", exclude_none=True) for slate in slates}
