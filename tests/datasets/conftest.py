from tests.offline import offline as offline
