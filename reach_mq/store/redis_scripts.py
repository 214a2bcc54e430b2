"""What the store runs within Redis."""

# ARGV: two JSON lists, because the library is slow to send many words. The first has each key that was read, with
# null or a field's name, and the SHA-1 that it must still have. The second has the commands. Each null in those
# stands for the next of the further ARGV, so that data need not be escaped.
COMMIT = """
for _, read in ipairs(cjson.decode(ARGV[1])) do
  local key, name, value = read[1], read[2]
  if type(name) == 'string' then value = redis.call('HGET', key, name) else value = redis.call('GET', key) end
  if redis.sha1hex(value or '') ~= read[3] then return 0 end
end
local used = 2
for _, command in ipairs(cjson.decode(ARGV[2])) do
  for i, word in ipairs(command) do
    if word == cjson.null then
      used = used + 1
      command[i] = ARGV[used]
    end
  end
  redis.call(unpack(command))
end
return 1
"""
# ARGV: a JSON list of keys, each with null, with a field's name, or with how many of a sorted set are wanted.
# Then the records' prefix. The record of a set's first member follows its members, which saves the next fetch.
SNAPSHOT = """
local found = {redis.call('TIME')}
for i, read in ipairs(cjson.decode(ARGV[1])) do
  local key, what = read[1], read[2]
  if type(what) == 'string' then found[i + 1] = redis.call('HGET', key, what)
  elseif type(what) == 'number' then
    local ranked = redis.call('ZRANGEBYSCORE', key, '-inf', '+inf', 'WITHSCORES', 'LIMIT', 0, what)
    found[i + 1] = {ranked, ranked[1] and redis.call('GET', ARGV[2] .. ranked[1]) or false}
  else found[i + 1] = redis.call('GET', key) end
end
return found
"""
# KEYS: the index of lasting records, the list of indexes in use, and then other indexes. ARGV: a time, and the
# records' prefix. Gives how many it removed.
UNLIST = """
local removed = 0
for k = 3, #KEYS do
  local old = redis.call('ZRANGEBYSCORE', KEYS[k], '-inf', ARGV[1], 'WITHSCORES', 'LIMIT', 0, 200)
  for i = 1, #old, 2 do
    if redis.call('PTTL', ARGV[2] .. old[i]) == -1 then redis.call('ZADD', KEYS[1], old[i + 1], old[i]) end
    redis.call('ZREM', KEYS[k], old[i])
  end
  if redis.call('PTTL', KEYS[k]) == -2 then redis.call('ZREM', KEYS[2], KEYS[k]) end
  removed = removed + #old / 2
  if removed >= 200 then break end
end
return removed
"""
# KEYS: an index. ARGV: a rank, the records' prefix, and the texts that a record must hold. Gives how many it has
# looked at, and then the ids of those that fit. It stops early, because Redis does nothing else meanwhile.
SEARCH = """
local found, bytes, call, find = {0}, 0, redis.call, string.find
for _, id in ipairs(call('ZREVRANGE', KEYS[1], ARGV[1], ARGV[1] + 499)) do
  local record = call('GET', ARGV[2] .. id)
  local fits = record
  for i = 3, #ARGV do fits = fits and find(record, ARGV[i], 1, true) end
  found[1], bytes = found[1] + 1, bytes + (record and #record or 0)
  if fits then found[#found + 1] = id end
  if #found > 50 or bytes > 2^21 then break end
end
return found
"""
