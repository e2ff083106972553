def why_not_rewritten():
    return None
