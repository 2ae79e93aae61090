-- Every call that Slatewise makes to a Redis shard. ARGV[1] is one MessagePack array.
-- KEYS[1] counts this worker's calls. Redis loses only its latest writes, so a count below the last one
-- acknowledged shows that the shard was rolled back, before anything is built on what is left.
local acknowledged, operation, shared, rows = unpack(cmsgpack.unpack(ARGV[1]))
if tonumber(redis.call('GET', KEYS[1]) or 0) < acknowledged then
  return redis.error_reply('ROLLEDBACK it has lost writes')
end
redis.call('SET', KEYS[1], acknowledged + 1, 'EX', 86400)

local results = {}

if operation == 'mark' then
  for _, row in ipairs(rows) do
    redis.call('HSET', shared, row[1], row[2])
  end

elseif operation == 'marks' then
  return redis.call('HGETALL', shared)

elseif operation == 'read' then
  local version_field, state_field = unpack(shared)
  for i, row in ipairs(rows) do
    local version = redis.call('HGET', row[1], version_field)
    if version and version ~= row[2] then
      results[#results + 1] = i
      results[#results + 1] = version
      results[#results + 1] = redis.call('HGET', row[1], state_field)
    elseif version then
      results[#results + 1] = -i
    end
  end

else
  -- A row is the key, the expected version, and a value for each of `fields` but the first, which is the version.
  local version, fields, erased, ttl = unpack(shared)
  local pairs_ = {fields[1], version}
  for i, row in ipairs(rows) do
    local key = row[1]
    if (redis.call('HGET', key, fields[1]) or '') ~= row[2] then
      results[#results + 1] = i
    else
      if #erased > 0 then
        redis.call('HDEL', key, unpack(erased))
      end
      if row[3] ~= '' then
        for f = 2, #fields do
          pairs_[2 * f - 1], pairs_[2 * f] = fields[f], row[f + 1]
        end
        redis.call('HSET', key, unpack(pairs_))
        if ttl > 0 then
          redis.call('EXPIRE', key, ttl)
        end
      end
    end
  end
end
return results
